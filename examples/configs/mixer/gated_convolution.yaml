_target_: examples.mixer.GatedConvolution
taps: 4

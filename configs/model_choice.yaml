# How every command names a model.
checkpoint: null # a run, a model folder or a hub id; by default the newest finished model
device: auto # or cpu, cuda, cuda:1
threshold: null # another entropy threshold than the model was trained with
context: null # the bytes in a window, if not the model's own
trust_code: false # let the model import the classes that it names

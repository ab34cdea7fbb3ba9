# blt report runs=FOLDER [output=FOLDER]
runs: outputs # a folder or a list of them; every run below is compared
output: outputs/report # gets a table as Markdown and CSV, and the plots
formats: [png, svg, pdf] # of the plots
size_keys: [width, layers, heads, ffn_width] # arms that differ only in keys with these endings are sizes of one family
predict: null # FLOPs at which to read off each family's law

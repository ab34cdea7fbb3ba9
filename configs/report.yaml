# blt report runs=FOLDER [output=FOLDER]
runs: outputs # a folder or a list of them; every run below is compared
output: outputs/report # gets a table as Markdown and CSV, and the plots

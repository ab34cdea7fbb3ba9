# blt report runs=FOLDER [output=FOLDER]
runs: outputs # a folder or a list of them; every finished run below is compared
output: outputs/report # gets report.md, report.csv and report.png

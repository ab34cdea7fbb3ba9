path: null # a file, folder or glob; by default the Python standard library's source
valid_path: null # by default a stable part of the data is held out
valid_fraction: 0.05

format: auto # by file ending; or text, raw, jsonl, json, csv, tsv, parquet, arrow
documents: file # or line, paragraph
encoding: null
delimiter: null
quoted: true
skip_lines: 0
column: null
prompt_column: null
response_column: null
skip_long_pairs: false
max_record_bytes: 67108864

hub: null # a dataset's name on the hub, or a local dataset folder
hub_config: null
hub_revision: null
hub_split: train
hub_valid_split: null
max_bytes: null

sources: null # a mixture: {name: {path: …, weight: …}, …}

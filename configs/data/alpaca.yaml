# Records of instruction, input and output, as conversations. Name them with data.path or data.hub.
defaults:
  - default

prompt_template: "{instruction}\n\n{input}"
response_column: output

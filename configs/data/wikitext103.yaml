# Wikipedia articles (CC BY-SA). Each record, a paragraph or a heading, is a document.
defaults:
  - default

hub: Salesforce/wikitext
hub_config: wikitext-103-raw-v1
hub_valid_split: validation
column: text
score_copies: true # as published figures do

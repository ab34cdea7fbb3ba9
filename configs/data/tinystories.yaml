# Short synthetic stories (CDLA-Sharing-1.0).
defaults:
  - default

hub: roneneldan/TinyStories
hub_valid_split: validation
column: text

# Further keys, added as +patcher.name=value, go to the constructor.
kind: custom
_target_: ???
max_length: null

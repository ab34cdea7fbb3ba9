app_name: blt
header: ""
footer: ""
template: |
  Set any key as key=value, and choose from a group as group=option. Add -m to sweep over key=a,b,c.

  Groups:
  $APP_CONFIG_GROUPS
  Keys:
  $CONFIG

# A model that reads its text many times grows too sure of it. This takes some of that back.
_target_: blt.objective.Tempered
temperature: 1.2

_target_: examples.objective.Distillation
teacher: ???
weight: 0.5

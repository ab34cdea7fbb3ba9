# @package _global_
# The paper's Table 1. MBPP and HumanEval need run_code=true.
tasks:
  - arc_easy
  - arc_challenge
  - hellaswag
  - piqa
  - {task: mmlu, num_fewshot: 5}
  - {task: mbpp, num_fewshot: 3}
  - humaneval

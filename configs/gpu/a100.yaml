# A100 SXM
memory_gb: 80
flops_per_second: 9.0e13
fp32_flops_per_second: 7.8e12
link_bytes_per_second: 2.4e11

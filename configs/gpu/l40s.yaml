# On PCIe 4
memory_gb: 48
flops_per_second: 1.05e14
fp32_flops_per_second: 3.7e13
link_bytes_per_second: 2.5e10

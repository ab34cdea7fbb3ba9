# On PCIe 4
memory_gb: 24
flops_per_second: 4.8e13
fp32_flops_per_second: 3.3e13
link_bytes_per_second: 2.5e10

node_bytes_per_second: 1.6e11

node_bytes_per_second: 4e10

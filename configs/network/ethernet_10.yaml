node_bytes_per_second: 1e9

"""What sharding costs on a backend: time, in `runner`, and bytes moved, in `traffic`."""

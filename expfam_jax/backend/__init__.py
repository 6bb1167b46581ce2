"""Everything that depends on XLA or a device: precision, tuning, chunking, sharding and jaxprs."""

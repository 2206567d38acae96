"""Devices, meshes, specs, layouts and arrays: what the rest of the model is built on."""

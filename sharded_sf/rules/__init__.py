"""The update equations, as pure functions that know nothing of devices, storage or sharding."""

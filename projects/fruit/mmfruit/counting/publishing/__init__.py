"""Sending events and a heartbeat to machines, over MQTT and Modbus TCP."""

"""The operations that modules compute with, and the devices that supply them."""

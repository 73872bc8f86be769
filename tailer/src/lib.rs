//! Follows MongoDB and writes its changes to the bus.

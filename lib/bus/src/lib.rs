//! Queues, leases, dead letters and the stage runner, on NATS JetStream.

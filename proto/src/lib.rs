//! Opgate's protobuf messages and gRPC services.

/// The public API: `Control` and `Plugin`.
pub mod v1 {
    tonic::include_proto!("opgate.v1");

    /// What gRPC reflection serves.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("public");
}

/// What travels and is stored on the bus. Private, but every later release must still read it.
pub mod bus {
    tonic::include_proto!("opgate.bus");

    impl Position {
        /// Whether events before the cursor still wait in side storage.
        pub fn has_parked(&self) -> bool {
            !self.parked.is_empty() || !self.requeued.is_empty()
        }
    }

    impl Refusals {
        /// Of a source's record.
        pub fn name(source: &str) -> String {
            format!("refusals {source}")
        }
    }

    impl IndexJobs {
        /// Of a sink's record.
        pub fn name(route: &str, sink: &str) -> String {
            format!("index-jobs {route}/{sink}")
        }
    }
}

//! Schema discovery and the Airbyte protocol.

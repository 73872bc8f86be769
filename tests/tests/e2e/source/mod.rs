//! Reading MongoDB.

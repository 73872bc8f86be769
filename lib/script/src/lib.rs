//! The QuickJS sandbox and its value conversions.

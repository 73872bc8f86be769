//! Nothing is lost through kills and freezes.

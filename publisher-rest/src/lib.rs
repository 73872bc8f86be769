//! Delivers events to webhooks and to the log.

//! Why a command or a stream failed, in the kinds that Airbyte tells apart.

use opgate_mongo::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The config, the catalog or the state is not valid.
    #[error("{0}")]
    Input(String),
    /// Trying again will not help until the user changes something.
    #[error("{0}")]
    Setup(String),
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    System(String),
}

impl Failure {
    pub fn airbyte_type(&self) -> &'static str {
        match self {
            Self::Input(_) | Self::Setup(_) => "config_error",
            Self::Transient(_) => "transient_error",
            Self::System(_) => "system_error",
        }
    }

    pub fn within(mut self, context: &str) -> Self {
        let (Self::Input(text) | Self::Setup(text) | Self::Transient(text) | Self::System(text)) = &mut self;
        *text = format!("{context}: {text}");
        self
    }
}

impl From<opgate_mongo::Error> for Failure {
    fn from(error: opgate_mongo::Error) -> Self {
        match error.kind {
            ErrorKind::Unavailable => Self::Transient(error.to_string()),
            ErrorKind::Denied | ErrorKind::Unsupported => Self::Setup(error.to_string()),
            ErrorKind::HistoryLost => {
                Self::Setup(format!("{}; refresh the stream, then sync more often or enlarge the oplog", error.cause))
            }
            ErrorKind::TooLarge | ErrorKind::Refused => Self::System(error.to_string()),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast::<opgate_mongo::Error>().map_or_else(|other| Self::Setup(format!("{other:#}")), Self::from)
    }
}

//! `[aws-connect]`, which becomes the sink's `auth`.

use serde::Deserialize;
use serde_json::{Value, json};
use toml::Table;

use super::{
    notes::Notes,
    settings::{given, spelt},
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct AwsConnect {
    /// 0 takes the two keys from this table. The others take them from a file, the environment or a role.
    strategy: i64,
    access_key: String,
    secret_key: String,
    region: String,
    profile: String,
    credentials_file: String,
    #[serde(flatten)]
    pub others: Table,
}

impl AwsConnect {
    /// None if monstache did not sign its requests.
    pub fn auth(&self) -> Option<Value> {
        let signs = self.strategy != 0 || !self.access_key.is_empty() || !self.secret_key.is_empty();
        let region = given(&self.region).map_or_else(|| "us-east-1".to_owned(), spelt);
        signs.then(|| json!({"aws": {"region": region, "service": "es"}}))
    }

    pub fn add_notes(&self, notes: &mut Notes) {
        if self.auth().is_none() {
            return notes
                .left_out("aws-connect", "it has no keys and no `strategy`, so monstache did not sign requests");
        }
        if self.region.is_empty() {
            notes.undecided("aws-connect: it has no `region`; correct `auth.aws.region`");
        }
        for (applies, variables) in [
            (self.strategy == 0, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to its `access-key` and `secret-key`"),
            (!self.profile.is_empty(), "AWS_PROFILE to its `profile`"),
            (!self.credentials_file.is_empty(), "AWS_SHARED_CREDENTIALS_FILE to its `credentials-file`"),
        ] {
            if applies {
                notes.differs(&format!(
                    "`aws-connect` became `auth.aws`, which uses the AWS SDK's credentials. Set {variables}."
                ));
            }
        }
    }
}

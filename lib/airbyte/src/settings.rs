//! The connector's config, and the database that it connects to.

use std::path::Path;

use bson::rawdoc;
use opgate_mongo::Mongo;
use serde_json::Value as Json;

use crate::{failure::Failure, input};

pub struct Database {
    pub mongo: Mongo,
    pub name: String,
    pub sample: Option<u32>,
}

/// Errors name a key and never quote its value, which may be a secret.
struct Settings(Json);

impl Database {
    pub async fn open(config: &Path) -> Result<Self, Failure> {
        let settings = Settings(input::read(config)?);
        let name = settings.text("database")?.ok_or_else(|| Failure::Input("the config needs a `database`".into()))?;
        let sample = settings.parsed::<std::num::NonZeroU32>("discover_sample_size", "a number above 0")?;
        Ok(Self { mongo: opgate_mongo::connect(&settings.uri()?).await?, name, sample: sample.map(Into::into) })
    }

    /// Reads one document, since a user with no role at all may still connect and list.
    pub async fn check(&self) -> Result<(), Failure> {
        let Some(first) = self.mongo.collections(&self.name).await?.into_iter().next() else {
            return Err(Failure::Setup(format!(
                "the database `{}` has no collection that this user may read; check its name, and that the user has \
                 the role `read` on it",
                self.name
            )));
        };
        self.mongo.cursor(&self.name, rawdoc! {"find": first.name, "limit": 1}, None).await?;
        Ok(())
    }
}

impl Settings {
    fn uri(&self) -> Result<String, Failure> {
        let host = match (self.text("uri")?, self.text("host")?) {
            (Some(uri), None) => return Ok(uri),
            (None, Some(host)) => host,
            _ => return Err(Failure::Input("the config needs either `uri` or `host`, and not both".into())),
        };
        let port: Option<u16> = self.parsed("port", "a number up to 65535")?;
        let addresses = host.split(',').map(|host| address(host.trim(), port.unwrap_or(27017)));
        let addresses = addresses.collect::<Result<Vec<_>, _>>()?.join(",");
        let mut options = Vec::new();
        let credentials = match (self.text("user")?, self.text("password")?) {
            (Some(user), Some(password)) => {
                options.push(("authSource", self.text("auth_source")?.unwrap_or_else(|| "admin".into())));
                format!("{}:{}@", encode(&user), encode(&password))
            }
            (None, None) => String::new(),
            _ => return Err(Failure::Input("the config needs both `user` and `password`, or neither".into())),
        };
        options.extend(self.text("replica_set")?.map(|name| ("replicaSet", name)));
        let authority = self.text("ca_file")?;
        if self.parsed("ssl", "true or false")?.unwrap_or(authority.is_some()) {
            options.push(("tls", "true".into()));
            options.extend(authority.or_else(|| std::env::var("SSL_CERT_FILE").ok()).map(|path| ("tlsCAFile", path)));
        }
        let options: Vec<_> = options.iter().map(|(name, value)| format!("{name}={}", encode(value))).collect();
        let query = if options.is_empty() { "" } else { "?" };
        Ok(format!("mongodb://{credentials}{addresses}/{query}{}", options.join("&")))
    }

    /// A blank field in Airbyte's form gives an empty string, which counts as absent.
    fn text(&self, key: &str) -> Result<Option<String>, Failure> {
        match &self.0[key] {
            Json::Null => Ok(None),
            Json::String(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
            scalar @ (Json::Number(_) | Json::Bool(_)) => Ok(Some(scalar.to_string())),
            Json::Array(_) | Json::Object(_) => Err(invalid(key, "a single value")),
        }
    }

    fn parsed<T: std::str::FromStr>(&self, key: &str, expected: &str) -> Result<Option<T>, Failure> {
        // Some JSON writers give every number a fraction.
        let parse = |text: String| text.trim().trim_end_matches(".0").parse().map_err(|_| invalid(key, expected));
        self.text(key)?.map(parse).transpose()
    }
}

fn address(host: &str, port: u16) -> Result<String, Failure> {
    if host.parse::<std::net::Ipv6Addr>().is_ok() {
        Ok(format!("[{host}]:{port}"))
    } else if host.is_empty() || !host.chars().all(|c| c.is_alphanumeric() || "-._:[]".contains(c)) {
        Err(invalid("host", "a host name or an address; a whole URI belongs in `uri`"))
    } else if host.contains(':') && !host.ends_with(']') {
        Ok(host.to_owned())
    } else {
        Ok(format!("{host}:{port}"))
    }
}

fn encode(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

fn invalid(key: &str, expected: &str) -> Failure {
    Failure::Input(format!("`{key}` in the config must be {expected}"))
}

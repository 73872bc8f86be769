//! The access tokens of MONGODB-OIDC. The driver keeps a token, and asks for another when the server refuses it.
//!
//! The driver's own clients for Azure and Google Cloud would bring a second HTTP library and TLS provider.

use std::{env, time::Duration};

use futures::FutureExt;
use mongodb::options::oidc::{Callback, IdpServerResponse};
use percent_encoding::percent_decode_str;

use super::bad_option;
use crate::{Error, ErrorKind, Result};

const TOKEN_FILE: &str = "OIDC_TOKEN_FILE";
const KUBERNETES_VARIABLES: [&str; 2] = ["AZURE_FEDERATED_TOKEN_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"];
const KUBERNETES_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Shorter than the deadline of the request that waits for the connection, so that this error is the one reported.
const TIMEOUT: Duration = Duration::from_secs(8);

/// Only the environment names a file or an address. A config can come through the API, and must not be able to send any
/// file of the machine to a server.
#[derive(Clone)]
pub(super) enum TokenSource {
    File,
    Kubernetes,
    Azure { resource: String },
    Google { audience: String },
}

impl TokenSource {
    /// `properties` is the value of `authMechanismProperties`, as written.
    pub(super) fn parse(properties: &str) -> Result<Self> {
        let bad = |reason: &str, fix: &str| bad_option("authMechanismProperties", reason, fix);
        let properties = percent_decode_str(properties).decode_utf8_lossy();
        let (mut environment, mut resource) = (None, None);
        for property in properties.split(',').filter(|property| !property.is_empty()) {
            match property.split_once(':') {
                Some((name, value)) if name.eq_ignore_ascii_case("ENVIRONMENT") => environment = Some(value),
                Some((name, value)) if name.eq_ignore_ascii_case("TOKEN_RESOURCE") => resource = Some(value.to_owned()),
                _ => {
                    return Err(bad("MONGODB-OIDC takes only `ENVIRONMENT` and `TOKEN_RESOURCE`", "remove the others"));
                }
            }
        }
        match (environment, resource) {
            (None | Some("test"), None) => Ok(Self::File),
            (Some("k8s"), None) => Ok(Self::Kubernetes),
            (Some("azure"), Some(resource)) => Ok(Self::Azure { resource }),
            (Some("gcp"), Some(audience)) => Ok(Self::Google { audience }),
            _ => Err(bad(
                "its `ENVIRONMENT` is unknown, or does not go with its `TOKEN_RESOURCE`",
                "write `ENVIRONMENT:k8s`, `ENVIRONMENT:azure,TOKEN_RESOURCE:audience` or \
                 `ENVIRONMENT:gcp,TOKEN_RESOURCE:audience`",
            )),
        }
    }

    /// On Azure, `user` is the client id of a managed identity.
    ///
    /// The token goes to any host. MongoDB's specification applies `ALLOWED_HOSTS` only to interactive logins.
    pub(super) fn into_callback(self, user: Option<String>) -> Callback {
        Callback::machine(move |_| self.clone().respond(user.clone()).boxed())
    }

    async fn respond(self, user: Option<String>) -> mongodb::error::Result<IdpServerResponse> {
        let token = self.token(user).await.map_err(mongodb::error::Error::custom)?;
        Ok(IdpServerResponse::builder().access_token(token.trim()).build())
    }

    async fn token(self, user: Option<String>) -> Result<String> {
        match self {
            Self::File => {
                let fix = "set OIDC_TOKEN_FILE to a file that holds the token, or add `authMechanismProperties` with \
                           an `ENVIRONMENT` to the URI";
                read(env::var(TOKEN_FILE).map_err(|_| no_token(format!("{TOKEN_FILE} is not set"), fix))?, fix).await
            }
            Self::Kubernetes => {
                let named = KUBERNETES_VARIABLES.into_iter().find_map(|name| env::var(name).ok());
                let path = named.unwrap_or_else(|| KUBERNETES_FILE.to_owned());
                read(path, "mount the token of a service account in the pod").await
            }
            Self::Azure { resource } => {
                let origin = env::var("AZURE_POD_IDENTITY_AUTHORITY_HOST");
                let origin = origin.unwrap_or_else(|_| "http://169.254.169.254".to_owned());
                let url = format!("{}/metadata/identity/oauth2/token", origin.trim_end_matches('/'));
                let mut query = vec![("api-version", "2018-02-01".to_owned()), ("resource", resource)];
                query.extend(user.map(|id| ("client_id", id)));
                let fix = "give this machine a managed identity, and check `TOKEN_RESOURCE` and the URI's user, which \
                           is the identity's client id";
                let answer = fetch("Azure", url, query, ("Metadata", "true"), fix).await?;
                let answer: serde_json::Value = serde_json::from_str(&answer).unwrap_or_default();
                let token = answer["access_token"].as_str().map(str::to_owned);
                token.ok_or_else(|| no_token("Azure's metadata service gave no `access_token`".to_owned(), fix))
            }
            Self::Google { audience } => {
                let host = env::var("GCE_METADATA_HOST").unwrap_or_else(|_| "metadata.google.internal".to_owned());
                let url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/identity");
                let fix = "give this machine a service account, and check `TOKEN_RESOURCE`";
                fetch("Google Cloud", url, vec![("audience", audience)], ("Metadata-Flavor", "Google"), fix).await
            }
        }
    }
}

async fn read(path: String, fix: &'static str) -> Result<String> {
    let unreadable = |error| no_token(format!("cannot read {path}: {error}"), fix);
    opgate_config::decode_text(tokio::fs::read(&path).await.map_err(unreadable)?).map_err(unreadable)
}

/// It uses no proxy, because a metadata service is local to the machine and its answer is a secret.
async fn fetch(
    cloud: &'static str,
    url: String,
    query: Vec<(&'static str, String)>,
    header: (&'static str, &'static str),
    fix: &'static str,
) -> Result<String> {
    let failed = |error: reqwest::Error| {
        let outcome =
            error.status().map_or_else(|| "cannot be reached".to_owned(), |status| format!("answered {status}"));
        no_token(format!("{cloud}'s metadata service {outcome}"), fix)
    };
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none());
    let request = client.timeout(TIMEOUT).build().map_err(failed)?.get(url).query(&query).header(header.0, header.1);
    let response = request.send().await.and_then(reqwest::Response::error_for_status).map_err(failed)?;
    response.text().await.map_err(failed)
}

fn no_token(cause: String, fix: &str) -> Error {
    Error::new(ErrorKind::Denied, format!("cannot get a token for MONGODB-OIDC: {cause}"), fix)
}

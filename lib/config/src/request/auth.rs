//! `auth`: credentials that change while Opgate runs.

use crate::{component::*, grammar::Key};

pub(crate) const AUTH: Key =
    optional("auth", Shape::Section(&KINDS), "A token from a file, OAuth 2, or an AWS signature.");

static KINDS: Section = Section {
    name: "auth",
    about: "Sets the `Authorization` header. Give one of the keys.",
    keys: &[
        optional("bearer_file", Text, "A file that holds a bearer token. It is read again when it changes."),
        optional("oauth2", Shape::Section(&OAUTH2), "The client credentials grant."),
        optional("aws", Shape::Section(&AWS), "Signature Version 4."),
    ],
};

static OAUTH2: Section = Section {
    name: "oauth2",
    about: "The token is cached, and renewed before it expires or after a 401.",
    keys: &[
        required("token_url", Text, "The token endpoint."),
        required("client_id", Text, "The client's id."),
        required("client_secret", Text, "The client's secret."),
        optional("scopes", TEXTS, "The scopes to ask for."),
    ],
};

static AWS: Section = Section {
    name: "aws",
    about: "Credentials come from the AWS SDK's default chain.",
    keys: &[
        required("region", Text, "Such as `eu-north-1`."),
        required("service", Text, "The service's signing name, such as `sqs`, `lambda`, `execute-api`, `s3` or `es`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub enum Auth {
    /// A path on the machine of the service that connects.
    BearerFile(EnvString),
    OAuth2(OAuth2),
    Aws {
        region: String,
        service: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct OAuth2 {
    pub token_url: EnvString,
    pub client_id: EnvString,
    pub client_secret: EnvString,
    pub scopes: Vec<EnvString>,
}

impl Auth {
    pub(crate) fn read(field: &Field) -> Option<Self> {
        let fields = field.section(&KINDS)?;
        match (fields.given("bearer_file"), fields.given("oauth2"), fields.given("aws")) {
            (Some(path), None, None) => path.text().map(Self::BearerFile),
            (None, Some(options), None) => oauth2(&options.section(&OAUTH2)?).map(Self::OAuth2),
            (None, None, Some(options)) => aws(&options.section(&AWS)?),
            (None, None, None) if fields.has_unknown_keys() => None,
            _ => field.fail("`auth` needs exactly one kind", "give one of `bearer_file`, `oauth2` and `aws`"),
        }
    }
}

fn oauth2(fields: &Fields) -> Option<OAuth2> {
    let token_url = fields.read("token_url", request::url);
    let [client_id, client_secret] = ["client_id", "client_secret"].map(|key| fields.read(key, Field::text));
    let scopes = fields.several("scopes", Field::text);
    Some(OAuth2 { token_url: token_url?, client_id: client_id?, client_secret: client_secret?, scopes: scopes? })
}

fn aws(fields: &Fields) -> Option<Auth> {
    let name = |field: &Field| {
        field.parsed("a valid name", "use letters, digits and `-`, as in `eu-north-1` or `execute-api`", |text| {
            let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
            is_name.then(|| text.to_owned())
        })
    };
    let (region, service) = (fields.read("region", name), fields.read("service", name));
    Some(Auth::Aws { region: region?, service: service? })
}

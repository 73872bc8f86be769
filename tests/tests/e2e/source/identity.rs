//! MONGODB-AWS and MONGODB-OIDC. The Community edition has neither, so a stand-in holds the server's side of each.

use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::{Binary, Document, doc, spec::BinarySubtype};
use hmac::{Hmac, KeyInit, Mac};
use opgate_tests::{Mongo, Opgate, Output, Reply, ServerRules, Webhook, opgate, output};
use sha2::{Digest, Sha256};

use super::Shop;

const STS_HOST: &str = "sts.eu-west-1.amazonaws.com";

/// Lets a connection run commands once it has shown the secret: an OIDC token, or a signature made with it.
#[derive(Clone, Default)]
struct Login {
    secret: Arc<Mutex<String>>,
    /// The secret with which this connection logged in.
    shown: Option<String>,
    nonce: Vec<u8>,
}

impl Login {
    fn with(secret: &str) -> Self {
        Self { secret: Arc::new(Mutex::new(secret.to_owned())), ..Self::default() }
    }

    fn step(&mut self, command: &Document, secret: String) -> Document {
        let payload = Document::from_reader(command.get_binary_generic("payload").unwrap().as_slice()).unwrap();
        let binary = |bytes| Binary { subtype: BinarySubtype::Generic, bytes };
        let reply = |done: bool, payload: Document| {
            doc! {"ok": 1, "conversationId": 1, "done": done, "payload": binary(payload.to_vec().unwrap())}
        };
        let is_valid = match command.get_str("mechanism").ok() {
            _ if command.get_str("$db").unwrap() != "$external" => false,
            Some("MONGODB-AWS") => {
                self.nonce = [payload.get_binary_generic("r").unwrap().as_slice(), &[7; 32]].concat();
                return reply(false, doc! {"s": binary(self.nonce.clone()), "h": STS_HOST});
            }
            Some(_) => payload.get_str("jwt").is_ok_and(|token| token == secret),
            None => payload.get_str("a").unwrap().ends_with(&signature(&payload, &self.nonce, &secret)),
        };
        self.shown = is_valid.then_some(secret);
        if is_valid {
            reply(true, doc! {})
        } else {
            doc! {"ok": 0, "code": 18, "errmsg": "Authentication failed."}
        }
    }
}

impl ServerRules for Login {
    fn answer(&mut self, command: &Document) -> Option<Document> {
        let secret = self.secret.lock().unwrap().clone();
        match command.keys().next().unwrap().as_str() {
            "saslStart" | "saslContinue" => Some(self.step(command, secret)),
            "hello" | "isMaster" => None,
            _ => match &self.shown {
                None => Some(doc! {"ok": 0, "code": 13, "errmsg": "it requires authentication"}),
                Some(shown) if *shown != secret => Some(doc! {"ok": 0, "code": 391, "errmsg": "the token has expired"}),
                Some(_) => None,
            },
        }
    }
}

/// The Signature Version 4 of the request that the server would send to STS.
fn signature(payload: &Document, nonce: &[u8], secret: &str) -> String {
    let (time, body) = (payload.get_str("d").unwrap(), "Action=GetCallerIdentity&Version=2011-06-15");
    let nonce = BASE64_STANDARD.encode(nonce);
    let mut headers = vec![("content-length", "43"), ("content-type", "application/x-www-form-urlencoded")];
    headers.extend([("host", STS_HOST), ("x-amz-date", time)]);
    headers.extend(payload.get_str("t").ok().map(|token| ("x-amz-security-token", token)));
    headers.extend([("x-mongodb-gs2-cb-flag", "n"), ("x-mongodb-server-nonce", nonce.as_str())]);
    let lines: Vec<_> = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let names: Vec<_> = headers.iter().map(|(name, _)| *name).collect();
    let hash = |text: &str| hex::encode(Sha256::digest(text));
    let request = format!("POST\n/\n\n{}\n{}\n{}", lines.concat(), names.join(";"), hash(body));
    let scope = format!("{}/eu-west-1/sts/aws4_request", &time[..8]);
    let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(&request));
    let mac = |key: Vec<u8>, text: &str| {
        Hmac::<Sha256>::new_from_slice(&key).unwrap().chain_update(text).finalize().into_bytes().to_vec()
    };
    hex::encode(scope.split('/').chain([signed.as_str()]).fold(format!("AWS4{secret}").into_bytes(), mac))
}

/// Runs `opgate discover` with only these variables, so that it can find no credentials of the machine's.
async fn discover(shop: &Shop, uri: &str, variables: &[(&str, &str)]) -> Output {
    let (mut command, home) = (opgate(&["discover", "--uri", uri, shop.db.name()]), tempfile::tempdir().unwrap());
    command.env_clear().env("HOME", home.path()).env("AWS_EC2_METADATA_DISABLED", "true");
    command.envs(variables.iter().copied());
    output(command).await
}

fn assert_works(found: Output) {
    assert!(found.code == 0 && found.stdout.contains("orders"), "{}", found.stderr);
}

fn assert_fails(found: Output, expected: &str) {
    assert!(found.code != 0 && found.stderr.contains(expected), "{}", found.stderr);
    assert!(!found.stderr.contains("secret"), "{}", found.stderr);
}

#[tokio::test]
async fn aws_keys_come_from_the_uri_or_the_environment() {
    let mongo = Mongo::shared().await;
    let (shop, server) = (Shop::on(&mongo).await, mongo.stand_in(Login::with("secret/1")).await);
    shop.insert("orders", doc! {"_id": 1}).await;
    let uri = format!("{}&authMechanism=MONGODB-AWS", server.uri);
    let with_keys = uri.replace("://", "://AKID:secret%2F1@") + "&authMechanismProperties=AWS_SESSION_TOKEN:a+b";
    assert_works(discover(&shop, &with_keys, &[]).await);
    let keys = |secret| [("AWS_ACCESS_KEY_ID", "AKID"), ("AWS_SECRET_ACCESS_KEY", secret)];
    assert_works(discover(&shop, &uri, &keys("secret/1")).await);
    assert_fails(discover(&shop, &uri, &keys("secret/2")).await, "check the AWS keys");
    assert_fails(discover(&shop, &uri, &[]).await, "cannot get AWS credentials");
}

#[tokio::test]
async fn oidc_tokens_come_from_a_file_or_a_metadata_service() {
    let mongo = Mongo::shared().await;
    let (shop, server) = (Shop::on(&mongo).await, mongo.stand_in(Login::with("secret-1")).await);
    shop.insert("orders", doc! {"_id": 1}).await;
    let plain = format!("{}&authMechanism=MONGODB-OIDC", server.uri);
    let uri = |properties: &str| format!("{plain}&authMechanismProperties=ENVIRONMENT:{properties}");

    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, "secret-1\n").unwrap();
    assert_works(discover(&shop, &uri("k8s"), &[("AWS_WEB_IDENTITY_TOKEN_FILE", path)]).await);
    std::fs::write(path, "secret-2").unwrap();
    assert_fails(discover(&shop, &plain, &[("OIDC_TOKEN_FILE", path)]).await, "check the token's issuer");
    assert_fails(discover(&shop, &plain, &[]).await, "OIDC_TOKEN_FILE is not set");

    let (metadata, proxy) = (Webhook::start().await, Webhook::start().await);
    metadata.reply_with(|request| match request.path.as_str() {
        "/metadata/identity/oauth2/token?api-version=2018-02-01&resource=api%3A%2F%2Fshop&client_id=me"
            if request.header("metadata") == Some("true") =>
        {
            Reply::ok().body(r#"{"access_token": "secret-1", "expires_in": "3599"}"#)
        }
        "/computeMetadata/v1/instance/service-accounts/default/identity?audience=shop"
            if request.header("metadata-flavor") == Some("Google") =>
        {
            Reply::ok().body("secret-1")
        }
        _ => Reply::status(400).body("secret-3"),
    });
    let (origin, proxy_url) = (metadata.url(), proxy.url());
    let variables = [
        ("AZURE_POD_IDENTITY_AUTHORITY_HOST", origin.as_str()),
        ("GCE_METADATA_HOST", origin.trim_start_matches("http://")),
        ("HTTP_PROXY", proxy_url.as_str()),
    ];
    let azure = uri("azure,TOKEN_RESOURCE:api%3A%2F%2Fshop");
    assert_works(discover(&shop, &azure.replace("://", "://me@"), &variables).await);
    assert_works(discover(&shop, &uri("gcp,TOKEN_RESOURCE:shop"), &variables).await);
    assert_fails(discover(&shop, &azure, &variables).await, "Azure's metadata service answered 400");
    assert!(proxy.requests().is_empty());
}

#[tokio::test]
async fn a_stream_goes_on_when_its_token_expires() {
    let (mongo, login) = (Mongo::shared().await, Login::with("secret-1"));
    let (mut shop, server) = (Shop::on(&mongo).await, mongo.stand_in(login.clone()).await);
    shop.uri = format!("{}&authMechanism=MONGODB-OIDC", server.uri);
    let running = Opgate::new(&shop.orders("")).file("token", "secret-1").env("OIDC_TOKEN_FILE", "token").start().await;
    running.write("token", "secret-2");
    *login.secret.lock().unwrap() = "secret-2".to_owned();
    // The first may answer a request that was already waiting.
    shop.insert("orders", doc! {"_id": 1}).await;
    shop.until("insert 1").await;
    shop.insert("orders", doc! {"_id": 2}).await;
    assert_eq!(shop.until("insert 2").await, ["insert 1", "insert 2"]);
}

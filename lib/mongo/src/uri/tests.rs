use mongodb::options::Tls;

use super::*;

/// `expected` is the query that the driver is given.
async fn check(query: &str, expected: &str) {
    let text = format!("mongodb://me:hunter2@h/?{query}");
    let mut uri = Uri::parse(&text).expect(query);
    options::adapt(&mut uri).expect(query);
    auth::adapt(&mut uri).expect(query);
    assert_eq!(uri.with_options(uri.options.len()), format!("mongodb://me:hunter2@h/?{expected}"));
    client_options(&text).await.expect(query);
}

async fn refused(uri: &str, expected: &str) {
    let error = client_options(uri).await.expect_err(uri).to_string();
    assert!(error.contains(expected) && !error.contains("hunter"), "{uri}: {error}");
}

#[tokio::test]
async fn other_drivers_options_are_rewritten_or_left_out() {
    for (query, expected) in [
        ("socketTimeoutMS=360000&timeoutMS=5&maxLifeTimeMS=1&useNewUrlParser=true&3t.uriVersion=3", ""),
        ("uuidRepresentation=standard&tz_aware=True&serverApi=1&", ""),
        ("RETRYWRITES=True&j=1&wtimeout=50&w=majority", "retryWrites=true&journal=true&wTimeoutMS=50&w=majority"),
        ("appName=a;b;replicaSet=rs0;", "appName=a;b&replicaSet=rs0"),
        ("appName=a&appName=@b@", "appName=@b@"),
        ("maxPoolSize=0&w=0&heartbeatFrequencyMS=100", "heartbeatFrequencyMS=500"),
        ("compressors=none", ""),
        ("compressors=lz4%2Czstd,snappy", "compressors=zstd,snappy"),
        ("authMechanism=DEFAULT&authSource=a", "authSource=a"),
        ("authMechanism=scram-sha-256", "authMechanism=SCRAM-SHA-256"),
        ("authMechanism=aws&authSource=admin", "authSource=$external&authMechanism=MONGODB-AWS"),
        ("ssl=true&ssl_ca_certs=a.pem&sslInvalidHostnameAllowed=true", "ssl=true&tlsCAFile=a.pem"),
        ("ssl=true&ssl_cert_reqs=CERT_NONE", "ssl=true&tlsAllowInvalidCertificates=true"),
        ("tls=false&tlsAllowInvalidCertificates=false&tlsCAFile=", "tls=false"),
        ("tls=true&tls=1", "tls=true"),
        (
            "readPreference=nearest&readPreferenceTags=dc:a&readPreferenceTags=",
            "readPreference=nearest&readPreferenceTags=dc:a&readPreferenceTags=",
        ),
    ] {
        check(query, expected).await;
    }
}

#[tokio::test]
async fn a_check_that_cannot_be_turned_off_leaves_tls_on_and_verified() {
    for query in ["tlsAllowInvalidHostnames=true", "tlsDisableOCSPEndpointCheck=true", "sslValidate=true"] {
        let options = client_options(&format!("mongodb://h/?{query}")).await.unwrap();
        assert!(matches!(options.tls, Some(Tls::Enabled(tls)) if tls.allow_invalid_certificates.is_none()), "{query}");
    }
}

#[tokio::test]
async fn the_driver_knows_every_option_that_is_passed_to_it() {
    for name in options::names() {
        let error = client_options(&format!("mongodb://h/?{name}=1")).await.err();
        assert!(error.is_none_or(|error| !error.cause.contains("Unsupported option")), "{name}");
    }
}

#[tokio::test]
async fn a_password_may_hold_what_other_drivers_allow() {
    let options = client_options("mongodb://me:a#[é]%40@[::1]:1/db").await.unwrap();
    assert_eq!(options.credential.unwrap().password.as_deref(), Some("a#[é]@"));
}

#[tokio::test]
async fn the_option_at_fault_is_named() {
    for (query, expected) in [
        ("appName=a&tlss=true", "`tlss` is unknown; did you mean `tls`?"),
        ("tlsCRLFile=hunter2", "`tlsCRLFile` cannot be used"),
        ("appName=a&maxPoolSize=hunter2&w=1", "`maxPoolSize` cannot be used"),
        ("tls=hunter2", "`tls` cannot be used"),
        ("tls=true&ssl=false", "`ssl` cannot be used"),
        ("ssl=true&tls=false", "`tls` cannot be used"),
        ("tls=true&tls=false", "`tls` cannot be used: it is given twice"),
        ("tls=false&tlsCAFile=hunter2", "`tlsCAFile` cannot be used: `tls=false`"),
        ("ssl_certfile=hunter2&ssl=0", "`tlsCertificateKeyFile` cannot be used: `tls=false`"),
        ("tls=false&tlsCertificateKeyFilePassword=hunter2", "`tlsCertificateKeyFilePassword` cannot be used"),
        ("readPreferenceTags=dc:hunter2", "`readPreferenceTags` cannot be used"),
        ("readPreference=secondary&maxStalenessSeconds=5", "`maxStalenessSeconds`"),
        ("proxyHost=h&proxyPort=hunter2", "`proxyPort` cannot be used"),
        ("loadBalanced=true&replicaSet=hunter2", "loadBalanced"),
        ("authMechanism=GSSAPI", "Kerberos"),
        ("authMechanism=hunter2", "`authMechanism` cannot be used"),
        ("authMechanism=MONGODB-X509", "tlsCertificateKeyFile"),
        ("authMechanism=MONGODB-OIDC&authMechanismProperties=ALLOWED_HOSTS:hunter2", "takes only `ENVIRONMENT`"),
        ("authMechanism=MONGODB-OIDC", "password must not be set"),
        ("authMechanism=MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:hunter2", "`authMechanismProperties`"),
        ("authMechanism=MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:azure", "TOKEN_RESOURCE"),
    ] {
        refused(&format!("mongodb://me:hunter2@h/?{query}"), expected).await;
    }
}

#[tokio::test]
async fn no_part_of_a_password_is_quoted() {
    for (uri, expected) in [
        ("hunter2", "malformed"),
        ("mongodb://me:hunter2/x@h", "malformed"),
        ("mongodb://me:hunter2?x@h", "malformed"),
        ("mongodb://me:hunter2%aé@h", "malformed"),
        ("mongodb://me:hunter2?w=1@h", "malformed"),
        ("mongodb://me:12?hunter2=x@h", "number 1 is unknown"),
        ("mongodb://me:a@b?hunter2=x&y=z@h", "number 1 is unknown"),
        ("mongodb://h/?tlsCertificateKeyFilePassword=a&hunter2=x", "number 2 is unknown"),
    ] {
        refused(uri, expected).await;
    }
}

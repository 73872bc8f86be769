//! Every option that the Node, Python and Java drivers take in a connection string, and what Opgate does with it.

use percent_encoding::percent_decode_str;

use super::{bad_option, parts::Uri};
use crate::Result;

#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// Kept as written.
    Text,
    /// Kept as `true` or `false`.
    Flag,
    Ignored,
    Refused {
        reason: &'static str,
        fix: &'static str,
    },
}

/// The names in each group are separated by white space.
const GROUPS: [(Rule, &str); 9] = [
    (
        Rule::Text,
        "appName authMechanism authMechanismProperties authSource compressors connectTimeoutMS heartbeatFrequencyMS
         localThresholdMS maxAdaptiveRetries maxConnecting maxIdleTimeMS maxPoolSize maxStalenessSeconds minPoolSize
         proxyHost proxyPassword proxyPort proxyUsername readConcernLevel readPreference readPreferenceTags replicaSet
         serverMonitoringMode serverSelectionTimeoutMS srvMaxHosts srvServiceName ssl_cert_reqs tlsCAFile
         tlsCertificateKeyFile tlsCertificateKeyFilePassword w wTimeoutMS zlibCompressionLevel",
    ),
    (
        Rule::Flag,
        "directConnection enableOverloadRetargeting journal loadBalanced retryReads retryWrites ssl sslValidate tls
         tlsAllowInvalidCertificates tlsAllowInvalidHostnames tlsDisableCertificateRevocationCheck
         tlsDisableOCSPEndpointCheck tlsInsecure",
    ),
    // Time limits and the tuning of sockets and pools. Opgate has deadlines of its own.
    (
        Rule::Ignored,
        "autoReconnect autoSelectFamily autoSelectFamilyAttemptTimeout connect family ipv6 keepAlive
         keepAliveInitialDelay maxLifeTimeMS minHeartbeatFrequencyMS noDelay poolSize reconnectInterval reconnectTries
         serverSelectionTryOnce socketCheckIntervalMS socketKeepAlive socketTimeoutMS streamType timeoutMS
         waitQueueMultiple waitQueueTimeoutMS",
    ),
    // How another driver turns BSON into its language's values, and what it logs.
    (
        Rule::Ignored,
        "bsonRegExp checkKeys datetime_conversion enableUtf8Validation forceServerObjectId ignoreUndefined
         minInternalBufferSize mongodbLogMaxDocumentLength mongodbLogPath monitorCommands promoteBuffers promoteLongs
         promoteValues raw serializeFunctions tz_aware unicode_decode_error_handler useBigInt64 uuidRepresentation",
    ),
    // Without these, Opgate is as strict or stricter, or they never had an effect on a connection.
    (
        Rule::Ignored,
        "adaptiveRetries dbName fsync gssapiServiceName safe serverApi slaveOk ssl_match_hostname
         sslInvalidHostnameAllowed useNewUrlParser useUnifiedTopology",
    ),
    (
        Rule::Refused {
            reason: "Opgate does not check lists of revoked certificates",
            fix: "remove it, if the server's certificate may go without that check",
        },
        "crl ssl_crlfile sslCRL tlsCRLFile",
    ),
    (
        Rule::Refused {
            reason: "Opgate reads certificates and keys only from PEM files",
            fix: "use `tlsCAFile`, and `tlsCertificateKeyFile` with the certificate and its key in one file",
        },
        "ca cert key pfx ssl_keyfile sslCert sslKey tlsCertificateFile",
    ),
    (
        Rule::Refused {
            reason: "Opgate has no such setting for its connections",
            fix: "remove it, if the connection may go without it",
        },
        "allowPartialTrustChain ciphers ecdhCurve localAddress localPort minDHSize rejectUnauthorized secureProtocol
         servername srvAllowedHostsSuffix",
    ),
    (
        Rule::Refused {
            reason: "Opgate does not encrypt or decrypt fields",
            fix: "remove it, and encrypted fields are delivered as they are stored",
        },
        "autoEncryption",
    ),
];

/// Older names, each with the present one.
const ALIASES: [(&str, &str); 9] = [
    ("j", "journal"),
    ("passphrase", "tlsCertificateKeyFilePassword"),
    ("ssl_ca_certs", "tlsCAFile"),
    ("ssl_certfile", "tlsCertificateKeyFile"),
    ("ssl_pem_passphrase", "tlsCertificateKeyFilePassword"),
    ("sslCA", "tlsCAFile"),
    ("sslPass", "tlsCertificateKeyFilePassword"),
    ("writeConcern", "w"),
    ("wtimeout", "wTimeoutMS"),
];

/// These turn off checks that the driver either never makes or cannot turn off alone.
const CHECKS: [&str; 3] =
    ["tlsAllowInvalidHostnames", "tlsDisableCertificateRevocationCheck", "tlsDisableOCSPEndpointCheck"];
/// These show that the user expects TLS. The other settings only say how strict it is to be.
const CERTIFICATES: [&str; 3] = ["tlsCAFile", "tlsCertificateKeyFile", "tlsCertificateKeyFilePassword"];
const COMPRESSORS: [&str; 3] = ["snappy", "zlib", "zstd"];
const MIN_HEARTBEAT_MILLIS: u64 = 500;

fn all() -> impl Iterator<Item = (&'static str, Rule)> {
    GROUPS.into_iter().flat_map(|(rule, names)| names.split_whitespace().map(move |name| (name, rule)))
}

/// The names of the options that are not refused.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    all().filter(|(_, rule)| !matches!(rule, Rule::Refused { .. })).map(|(name, _)| name)
}

/// The option's present name, and its rule.
pub(super) fn find(written: &str) -> Option<(&'static str, Rule)> {
    // Studio 3T adds its own settings to the strings that it exports.
    if written.starts_with("3t.") {
        return Some(("3t", Rule::Ignored));
    }
    let alias = ALIASES.iter().find(|(old, _)| old.eq_ignore_ascii_case(written));
    let wanted = alias.map_or(written, |(_, present)| *present);
    all().find(|(name, _)| name.eq_ignore_ascii_case(wanted))
}

/// Rewrites the values that other drivers take and this one does not.
pub(super) fn adapt(uri: &mut Uri) -> Result<()> {
    adapt_tls(uri)?;
    // 0 is a pool with no limit, and a write with no answer. Opgate needs both a limit and the answer.
    uri.options.retain(|(name, value)| !(matches!(*name, "maxPoolSize" | "w") && value == "0"));
    let heartbeat = uri.get("heartbeatFrequencyMS").and_then(|millis| millis.parse::<u64>().ok());
    if heartbeat.is_some_and(|millis| millis < MIN_HEARTBEAT_MILLIS) {
        uri.set("heartbeatFrequencyMS", &MIN_HEARTBEAT_MILLIS.to_string());
    }
    // The list is an offer to the server, so one that is unknown here, such as Node's `none`, is left out.
    if let Some(list) = uri.remove("compressors") {
        let list = percent_decode_str(&list).decode_utf8_lossy().to_ascii_lowercase();
        let known: Vec<_> = list.split(',').map(str::trim).filter(|name| COMPRESSORS.contains(name)).collect();
        if !known.is_empty() {
            uri.set("compressors", &known.join(","));
        }
    }
    Ok(())
}

fn adapt_tls(uri: &mut Uri) -> Result<()> {
    let (validates, requires) = (uri.remove("sslValidate"), uri.remove("ssl_cert_reqs"));
    if validates.as_deref() == Some("false") || matches!(requires.as_deref(), Some("CERT_NONE" | "0")) {
        uri.remove("tlsInsecure");
        uri.set("tlsAllowInvalidCertificates", "true");
    }
    let is_tls_setting = |name: &str| name.starts_with("tls") && name != "tls";
    let has_settings = uri.options.iter().any(|(name, _)| is_tls_setting(name));
    match uri.get("tls").or(uri.get("ssl")) {
        Some("false") => {
            // Python refuses this too. Node and Java connect in plain text.
            if let Some(name) = CERTIFICATES.into_iter().find(|name| uri.get(name).is_some_and(|it| !it.is_empty())) {
                let fix = "write `tls=true`, or remove this option to connect in plain text";
                return Err(bad_option(name, "`tls=false` or `ssl=false` turns TLS off", fix));
            }
            uri.options.retain(|(name, _)| !is_tls_setting(name));
        }
        // A setting implies TLS, and leaving the setting out must not turn TLS off.
        None if has_settings || validates.is_some() || requires.is_some() => uri.set("tls", "true"),
        _ => {}
    }
    uri.options.retain(|(name, _)| !CHECKS.contains(name));
    Ok(())
}

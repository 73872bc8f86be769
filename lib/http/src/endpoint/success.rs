//! `success`: a script that judges an answer.

use bson::{Bson, Document, RawDocumentBuf, doc};
use hyper::{HeaderMap, StatusCode};
use opgate_fault::{Failure, Fault};
use opgate_script::{Call, Script};

use super::reply::SEE_LOG;
use crate::answer;

/// Whether the script is asked. The other answers are about the endpoint or the credentials, so a script that expects
/// the API's usual body must not turn them into dead letters.
pub fn is_asked(status: StatusCode) -> bool {
    status.is_success() || (status.is_client_error() && !matches!(status.as_u16(), 401 | 403 | 407 | 408 | 425 | 429))
}

/// `Failure::Retry` is the script's `"retry"`. `endpoint` names the endpoint in messages.
pub async fn judge(
    script: &Script,
    endpoint: &str,
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<(), Failure> {
    let joined = |name| {
        let values = headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        Bson::from(values.collect::<Vec<_>>().join(", "))
    };
    let headers: Document = headers.keys().map(|name| (name.to_string(), joined(name))).collect();
    let argument = |body: Bson| {
        RawDocumentBuf::try_from(doc! {"status": i32::from(status.as_u16()), "headers": headers.clone(), "body": body})
    };
    let json = answer::parse(body).and_then(|json| argument(answer::to_bson(json)).ok());
    let argument =
        json.map_or_else(|| argument(String::from_utf8_lossy(body).into_owned().into()), Ok).map_err(Fault::new)?;

    let fault = |what: &str| Fault::new(format!("{endpoint} answered {status}, and `success` {what}"));
    let verdict = script.evaluate(vec![Call::value(argument)], None).await.remove(0).map_err(|error| {
        let fault = fault(&format!("failed: {error}")).fix(error.fix());
        if error.is_outage() { Failure::Outage(fault) } else { Failure::SplitBatch(fault) }
    })?;
    match (verdict.get().as_bool(), verdict.get().as_str().as_deref()) {
        (Some(true), _) => Ok(()),
        (Some(false), _) => Err(Failure::SplitBatch(
            fault("returned false").fix(format!("{SEE_LOG} for why, then replay the dead letter")),
        )),
        (_, Some("retry")) => Err(Failure::Retry(fault("asked for a retry").fix(SEE_LOG))),
        _ => Err(Failure::SplitBatch(fault("returned something else").fix("return true, false or \"retry\""))),
    }
}

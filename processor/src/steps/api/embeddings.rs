//! The client of an OpenAI-compatible `/embeddings` endpoint.

use std::time::Duration;

use opgate_bus::{Failure, Fault};
use opgate_config::{Embed, Encoding, Format};
use opgate_http::{Endpoint, Message, Method, Url};
use serde::Deserialize;
use serde_json::json;

/// Room for one vector of an answer. It holds 4,096 numbers that are each written on an indented line.
const VECTOR_BYTES: usize = 256 << 10;
/// A text that any model accepts.
const PROBE: &str = "ok";
/// The pauses before each further try of a request that fails while the probe succeeds.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

pub struct Embeddings {
    endpoint: Endpoint,
    url: Url,
    model: String,
    dimensions: Option<usize>,
}

#[derive(Deserialize)]
struct Answer {
    data: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    index: Option<usize>,
    embedding: Vec<f64>,
}

impl Embeddings {
    pub fn open(options: &Embed) -> Result<Self, Fault> {
        let mut url = opgate_http::parse_url(&options.url.resolve().map_err(Fault::new)?)?;
        // OpenAI's own clients are given a base URL.
        match url.path().trim_end_matches('/').to_owned() {
            root if root.is_empty() => url.set_path("/v1/embeddings"),
            base if base.ends_with("/v1") => url.set_path(&format!("{base}/embeddings")),
            _ => {}
        }
        let endpoint = Endpoint::open(&options.endpoint, Some(&options.url), None, Encoding::Json(Format::Plain))?;
        Ok(Self { endpoint, url, model: options.model.clone(), dimensions: options.dimensions })
    }

    /// A vector for each text. The failure is an outage, or `SplitBatch` if one of the texts is at fault.
    ///
    /// The status cannot tell which it is: one server answers 500 to a long text, and another 400 to an unknown model.
    /// So after a failure, a request with a harmless text decides.
    pub async fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f64>>, Failure> {
        let mut pauses = PAUSES.into_iter();
        loop {
            let (fault, pause) = match self.request(texts).await {
                Err(Failure::Retry(fault)) => (fault, pauses.next()),
                Err(Failure::SplitBatch(fault)) => (fault, None),
                other => return other,
            };
            if let Err(failure) = self.request(&[PROBE]).await {
                let fix = "check that the server works, and `url`, `model` and `dimensions`";
                return Err(match failure {
                    Failure::Retry(fault) | Failure::SplitBatch(fault) => Failure::Outage(fault.fix(fix)),
                    other => other,
                });
            }
            let fix =
                "it accepts other texts, so this one may be too long; set `max_chars`, then replay the dead letter";
            tokio::time::sleep(pause.ok_or_else(|| Failure::SplitBatch(fault.fix(fix)))?).await;
        }
    }

    async fn request(&self, texts: &[&str]) -> Result<Vec<Vec<f64>>, Failure> {
        let mut body = json!({"model": self.model, "input": texts});
        if let Some(dimensions) = self.dimensions {
            body["dimensions"] = dimensions.into();
        }
        let message = Message {
            method: &Method::POST,
            url: &self.url,
            headers: &[],
            body: Some(body.to_string().into_bytes()),
            origin: None,
            is_collection_event: false,
            answer_limit: Some((texts.len() + 8) * VECTOR_BYTES),
        };
        let answer = self.endpoint.send(message, || {}).await.result?;
        read(&answer, texts.len())
            .ok_or_else(|| Failure::Retry(Fault::new("the answer does not hold one vector for each text")))
    }
}

/// The vectors in the order of the texts, which need not be the answer's.
fn read(answer: &[u8], count: usize) -> Option<Vec<Vec<f64>>> {
    let mut items = serde_json::from_slice::<Answer>(answer).ok()?.data;
    items.sort_by_key(|item| item.index);
    let is_complete = items.len() == count && items.iter().enumerate().all(|(at, item)| item.index.unwrap_or(at) == at);
    is_complete.then(|| items.into_iter().map(|item| item.embedding).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_text_gets_the_vector_with_its_index_or_none_does() {
        let answer = |indexes: &[usize]| {
            let data: Vec<_> = indexes.iter().map(|index| json!({"index": index, "embedding": [index]})).collect();
            read(json!({"data": data}).to_string().as_bytes(), 2)
        };
        assert_eq!(answer(&[1, 0]), Some(vec![vec![0.0], vec![1.0]]));
        assert_eq!([answer(&[0]), answer(&[0, 0]), answer(&[1, 2]), answer(&[0, 1, 2])], [None, None, None, None]);
    }
}

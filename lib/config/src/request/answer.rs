//! A test's `answers`, which stand in for the APIs that steps call.

use crate::{Plan, component::*, grammar::Key};

pub(crate) const ANSWERS: Key = optional(
    "answers",
    Named(&ONE_ANSWER),
    "What each `http` or `embed` step gets back, by its `as`. A step that has none leaves the document as it is.",
);

static ONE_ANSWER: Shape = Shape::Section(&ANSWER);

static ANSWER: Section = Section {
    name: "answer",
    about: "Stands in for a step's API in a test.",
    keys: &[
        required("body", Shape::Any, "The JSON of a 200 answer. For `embed`, the vector."),
        optional("url", Text, "The URL that an `http` step must ask for."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct TestAnswer {
    /// The `as` of the steps that get it.
    pub into: String,
    pub body: serde_json::Value,
    /// As written, with any `${VAR}` unresolved.
    pub url: Option<String>,
}

impl TestAnswer {
    pub(crate) fn read_all(test: &Fields) -> Option<Vec<Self>> {
        let answer = |(key, value): &(Field, Field)| {
            let fields = value.section(&ANSWER)?;
            let body = fields.read("body", |body| body.json(Variables::Kept));
            let url = fields.optional("url", |url| url.verbatim().map(str::to_owned));
            Some(Self { into: key.key.clone(), body: body?, url: url? })
        };
        all(test.optional("answers", Field::entries)?.unwrap_or_default().iter().map(answer))
    }
}

impl Plan {
    /// A copy whose steps have these answers.
    pub fn with_answers(&self, answers: &[TestAnswer]) -> Result<Self, Fault> {
        let mut plan = self.clone();
        for answer in answers {
            let mut is_used = false;
            for step in plan.routes.iter_mut().flat_map(|route| &mut route.steps) {
                let (into, slot) = match step {
                    Step::Http(step) => (&step.into, &mut step.test_answer),
                    Step::Embed(step) => (&step.into, &mut step.test_answer),
                    _ => continue,
                };
                if *into == answer.into {
                    (*slot, is_used) = (Some(answer.clone()), true);
                }
            }
            if !is_used {
                let fault = Fault::new(format!("a test has an answer for `{}`, which no step sets", answer.into));
                return Err(fault.fix("name it after the `as` of an `http` or `embed` step"));
            }
        }
        Ok(plan)
    }
}

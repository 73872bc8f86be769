//! Reads `script` or `file`, with the limits beside them, and compiles it.

use opgate_script::{Limits, Script};

use super::{Field, Fields};
use crate::{problem::QUOTING, read_text};

impl Fields<'_> {
    pub fn has_script(&self) -> bool {
        self.has("script") || self.has("file")
    }

    pub fn optional_script(&self) -> Option<Option<Script>> {
        if self.has_script() {
            return self.script().map(Some);
        }
        self.needs("timeout", "script");
        self.needs("max_memory", "script");
        Some(None)
    }

    pub fn script(&self) -> Option<Script> {
        self.exclusive("script", "file");
        let timeout = self.read("timeout", Field::duration);
        let max_memory = self.read("max_memory", Field::size).map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
        let (field, source, what) = match (self.given("script"), self.given("file")) {
            (Some(field), _) => (field, field.verbatim()?.to_owned(), "the script".to_owned()),
            (None, Some(field)) => (field, file(field)?, format!("`{}`", field.verbatim()?)),
            (None, None) => return self.lacks("script", "file"),
        };
        let limits = timeout.zip(max_memory).map(|(timeout, max_memory)| Limits { timeout, max_memory });
        match Script::compile(&source, limits.unwrap_or_default()) {
            Ok(script) => limits.map(|_| script),
            Err(error) => {
                let line = error.line.map(|line| format!(" at its line {line}")).unwrap_or_default();
                let help = "write a function expression, assign one to `module.exports`, or use `export default`";
                field.fail(format!("{what} does not compile{line}: {}", error.message), format!("{help}; {QUOTING}"))
            }
        }
    }
}

fn file(field: &Field) -> Option<String> {
    let (name, checker) = (field.verbatim()?, field.checker);
    let mut files = checker.files.borrow_mut();
    if let Some(text) = files.get(name) {
        return Some(text.clone());
    }
    let missing = || std::io::Error::other("it was not stored with the config");
    match checker.directory.ok_or_else(missing).and_then(|directory| read_text(&directory.join(name))) {
        Ok(text) => Some(files.entry(name.to_owned()).or_insert(text).clone()),
        Err(cause) => {
            checker.lacks_a_file.set(true);
            field.fail(format!("cannot read `{name}`: {cause}"), "name a JavaScript file, relative to the config")
        }
    }
}

//! The three ways to write a script: a function expression, `module.exports = …`, and `export default …`.

use rquickjs::{Ctx, Error, Function, Module, Object, Result, Value, context::EvalOptions};

/// The name of the user's source in stack traces.
const FILE: &str = "script.js";

/// Runs the top level once. None if it yields no function.
pub fn function<'js>(ctx: &Ctx<'js>, source: &str) -> Result<Option<Function<'js>>> {
    let (module, exports) = (Object::new(ctx.clone())?, Object::new(ctx.clone())?);
    module.set("exports", exports.clone())?;
    ctx.globals().set("module", module.clone())?;
    ctx.globals().set("exports", exports)?;
    let last = run(ctx, source)?;
    Ok(module.get::<_, Value>("exports")?.into_function().or(last.into_function()))
}

/// The first line of the user's source in a stack trace.
pub fn line(stack: &str) -> Option<usize> {
    let after = stack.split_once(FILE)?.1.strip_prefix(':')?;
    after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn run<'js>(ctx: &Ctx<'js>, source: &str) -> Result<Value<'js>> {
    // Wrapped in a function, a form is parsed without being run. No wrapper adds a line before the source.
    let expression = source.trim_end().trim_end_matches(';');
    let not_an_expression = match parsed(ctx, &format!("() => ({expression}\n)"))? {
        Ok(expression) => return expression.call(()),
        Err(error) => error,
    };
    let is_statements = parsed(ctx, &format!("() => {{{source}\n}}"))?.is_ok();
    if !is_statements && source.contains("export ") {
        let (module, loaded) = Module::declare(ctx.clone(), FILE, source)?.eval()?;
        loaded.finish::<()>()?;
        return module.get("default");
    }
    // Parsed as statements, `function (doc) {…}` would fail for having no name, which hides the real mistake.
    let is_anonymous = source.trim_start().strip_prefix("function").is_some_and(|rest| rest.trim().starts_with('('));
    if is_anonymous { Err(ctx.throw(not_an_expression)) } else { evaluate(ctx, source) }
}

/// The function, or the syntax error.
fn parsed<'js>(ctx: &Ctx<'js>, source: &str) -> Result<std::result::Result<Function<'js>, Value<'js>>> {
    match evaluate(ctx, source) {
        Ok(value) => Ok(Ok(value.get()?)),
        Err(Error::Exception) => Ok(Err(ctx.catch())),
        Err(other) => Err(other),
    }
}

fn evaluate<'js>(ctx: &Ctx<'js>, source: &str) -> Result<Value<'js>> {
    let mut options = EvalOptions::default();
    // Scripts written for monstache assign to variables that they never declare.
    options.strict = false;
    options.filename = Some(FILE.into());
    ctx.eval_with_options(source, options)
}

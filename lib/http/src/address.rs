//! A request's method and URL, from the config and an event. No I/O.

use hyper::Method;
use opgate_config::{EnvTemplate, METHODS, Preview, check_url};
use opgate_event::{Event, Template};
use opgate_fault::Fault;
use url::Url;

/// Stands for a host that a variable holds.
const ANY_HOST: &str = "http://host/";

/// `name` is in upper case.
pub fn known_method(name: &str) -> Option<Method> {
    METHODS.contains(&name).then(|| name.parse().ok()).flatten()
}

pub fn has_body(method: &Method) -> bool {
    method != Method::GET && method != Method::HEAD
}

/// Resolves the variables, and checks that no event can choose the host.
pub fn url_template(written: &EnvTemplate) -> Result<Template, Fault> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Fault::new(format!("`url` is not a valid URL once its variables are resolved: {cause}"))
            .fix("give it a value such as http://localhost:9000/orders")
    };
    let template = written.resolve().map_err(Fault::new)?;
    template.check_url().map_err(|error| invalid(&error))?;
    check_url(template.prefix()).map_err(|error| invalid(&error))?;
    Ok(template)
}

/// A fault is the event's.
pub fn render_url(template: &Template, event: &Event) -> Result<Url, Fault> {
    parse_url(&render(template, event)?)
}

/// The `url` and `resolved_url` of a preview.
pub fn preview_url(url: &EnvTemplate, event: &Event) -> Result<Preview, Fault> {
    let shown = Template::parse(&format!("{ANY_HOST}{}", Preview::shown(url.text()))).map_err(Fault::new)?;
    Ok(Preview {
        url: Some(render(&shown, event)?[ANY_HOST.len()..].to_owned()),
        resolved_url: url.resolve().ok().and_then(|template| render_url(&template, event).ok()),
        ..Preview::default()
    })
}

fn render(template: &Template, event: &Event) -> Result<String, Fault> {
    let fix = "narrow the route's `match` to events that have the value, or change `url`";
    template.render_url(event).map_err(|error| Fault::new(format!("`url`: {error}")).fix(fix))
}

pub fn parse_url(url: &str) -> Result<Url, Fault> {
    let invalid = |cause: String| Fault::new(format!("the request's URL is not valid: {cause}"));
    match Url::parse(url).map_err(|error| invalid(error.to_string()))? {
        // The HTTP client's own limit.
        url if url.as_str().len() >= usize::from(u16::MAX) => Err(invalid("it is longer than 64 KiB".to_owned())),
        url if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(invalid("it does not begin with http:// or https://".to_owned())),
    }
}

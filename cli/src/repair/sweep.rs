//! `opgate sweep`.

use opgate_proto::v1::{HeldSweep, SweepReport, SweepRequest};

use crate::operate::{
    client::{ClientFlags, refused},
    table::plain,
};

pub async fn run(request: SweepRequest, client: &ClientFlags) -> anyhow::Result<()> {
    let route = request.route.clone();
    let reply = client.connect().await?.sweep(request).await.map_err(refused)?.into_inner();
    let mut text: String = reply.reports.iter().map(|report| describe(&route, report)).collect();
    if text.is_empty() {
        text = format!("{route} has no held sweep");
    }
    client.print(&reply, &text)
}

fn describe(route: &str, SweepReport { sink, result, sweep }: &SweepReport) -> String {
    let HeldSweep { count, total, unproven, sample, .. } = sweep.clone().unwrap_or_default();
    let foreign =
        if unproven > 0 { format!("\n  the sink cannot show that it wrote {unproven} of them") } else { String::new() };
    let text = match result.as_str() {
        "removed" => format!("removed {count} documents, except any that have been written since the scan"),
        "removing" => format!("confirmed; the sink removes {count} documents while it runs, see `opgate status`"),
        "cancelled" => format!("cancelled; {count} documents stay"),
        _ => format!(
            "a sweep would remove {count} of {total} documents, such as {}{foreign}\n  \
             add --confirm to remove them, or --cancel to keep them",
            plain(&sample.join(", "))
        ),
    };
    format!("{route}/{sink}: {text}\n")
}

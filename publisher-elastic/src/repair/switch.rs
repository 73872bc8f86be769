//! Replaces the old indexes with the rebuilt ones. Safe to repeat from any point.

use std::{collections::HashMap, time::Duration};

use opgate_bus::Failure;
use opgate_proto::bus::Rebuild;
use serde_json::{Map, Value, json};

use crate::{cluster::Aliases, names::served_name, sink::Sink};

/// Time to finish for searches that had already chosen an old index when its aliases moved.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Switched {
    /// Each name, and the index that it now stands for.
    pub aliases: HashMap<String, String>,
    pub notes: Vec<String>,
}

/// No write is in flight, so the old and the new indexes hold the same documents throughout.
pub async fn switch(sink: &Sink, rebuild: &Rebuild) -> Result<Switched, Failure> {
    let (cluster, suffix) = (&sink.cluster, &rebuild.suffix);
    let configured = sink.options().create.as_ref().and_then(|create| create["aliases"].as_object().cloned());
    let (mut switched, mut moves, mut takeovers) = (Switched::default(), Vec::new(), Vec::new());
    for (new, found) in cluster.resolve(&format!("*{suffix}")).await? {
        let name = served_name(&new).to_owned();
        let kept = format!("{name}{}", suffix.replacen("--r", "--old", 1));
        if !found.aliases.contains_key(&name) {
            cluster.refresh(&new).await?;
            let mut carried = Map::from_iter([(name.clone(), json!({}))]);
            for (old, Aliases { aliases }) in cluster.resolve(&name).await? {
                if rebuild.keep_old && served_name(&old) == name {
                    cluster.clone_index(&old, &kept).await?;
                }
                moves.extend(aliases.keys().map(|alias| json!({"remove": {"index": old, "alias": alias}})));
                carried.extend(aliases);
                if old == name {
                    // An alias cannot share its name with an index, so that index is removed in the same request.
                    carried.remove(&name);
                    takeovers.extend([json!({"remove_index": {"index": old}}), add(&new, &name, json!({}))]);
                } else if served_name(&old) == name {
                    cluster.set_hidden(&old, true).await?;
                } else {
                    switched
                        .notes
                        .push(format!("the old index `{old}` was left; delete it when you no longer need it"));
                }
            }
            carried.extend(configured.clone().unwrap_or_default());
            moves.extend(carried.into_iter().map(|(alias, options)| add(&new, &alias, options)));
        }
        if rebuild.keep_old && cluster.exists(&kept).await? {
            switched
                .notes
                .push(format!("the old index is kept as the hidden `{kept}`; delete it when you no longer need it"));
        }
        switched.aliases.insert(name, new);
    }
    if !moves.is_empty() {
        cluster.change_aliases(moves).await?;
        tokio::time::sleep(GRACE).await;
    }
    // Searches may be using the new indexes by now, so any failure is retried as an outage.
    retire(sink, takeovers, &mut switched).await.map_err(|failure| Failure::Outage(failure.fault().clone()))?;
    Ok(switched)
}

async fn retire(sink: &Sink, takeovers: Vec<Value>, switched: &mut Switched) -> Result<(), Failure> {
    let cluster = &sink.cluster;
    if !takeovers.is_empty() {
        cluster.change_aliases(takeovers).await?;
    }
    for (name, new) in &switched.aliases {
        for (old, found) in cluster.resolve(&format!("{name}--r*")).await? {
            if served_name(&old) == name && old != *new && found.aliases.is_empty() {
                cluster.delete(&old).await?;
            }
        }
        cluster.set_hidden(new, false).await?;
    }
    Ok(())
}

fn add(index: &str, alias: &str, options: Value) -> Value {
    let mut action = if let Value::Object(options) = options { options } else { Map::new() };
    action.extend([("index".to_owned(), json!(index)), ("alias".to_owned(), json!(alias))]);
    json!({"add": action})
}

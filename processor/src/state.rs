//! A step's collection in the state database.

use opgate_bus::{Failure, Fault};
use opgate_config::{EnvString, Plan, Route};
use opgate_mongo::state::Table;
use tokio::sync::OnceCell;

/// Connects at its first use, so that a step can be opened while the state database is down.
pub struct StateTable {
    uri: EnvString,
    database: String,
    name: String,
    opened: OnceCell<Table>,
}

impl StateTable {
    /// `name` is the collection's, such as `unwind.<route id>`.
    pub fn new(plan: &Plan, route: &Route, name: String) -> Result<Self, Fault> {
        let source = plan.source(&route.source).ok_or_else(|| Fault::new("the route's source is not in the config"))?;
        let (uri, database) = (plan.state_uri(source).clone(), plan.state.database.clone());
        Ok(Self { uri, database, name, opened: OnceCell::new() })
    }

    /// An error is an outage.
    pub async fn table(&self) -> Result<&Table, Failure> {
        let open = async || {
            let uri = self.uri.resolve().map_err(Fault::new)?;
            let mongo = opgate_mongo::connect(&uri).await.map_err(Fault::from)?;
            Ok::<_, Fault>(Table::new(&mongo, &self.database, &self.name))
        };
        self.opened.get_or_try_init(open).await.map_err(Failure::Outage)
    }
}

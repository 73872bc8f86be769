//! Adds to status what is wrong with the store of NATS, which no owner reports while it has nothing to write.

use opgate_bus::{EmptyStreams, Fault};
use opgate_proto::v1::{Problem, StatusResponse};
use tonic::Status;

use crate::{Control, unavailable};

impl Control {
    pub(crate) async fn status_with_storage(&self) -> Result<StatusResponse, Status> {
        let had_config = self.bus.deployed().is_ok();
        let mut status = self.status(&mut EmptyStreams::default()).await?;
        if had_config && status.revision == 0 {
            return Err(unavailable(Fault::new("NATS no longer has the config that it had").fix(
                "a server that starts on a full disk does not load its streams: make room, and restart it. If its \
                 store is gone for good, run `opgate apply`",
            )));
        }
        let shortage = self.bus.shortage();
        status.healthy &= shortage.is_none();
        for fault in shortage.into_iter().chain(self.bus.replication_warning()).chain(self.bus.account_warnings().await)
        {
            status.warnings.push(Problem { cause: fault.cause().to_owned(), fix: fault.remedy().to_owned(), time: 0 });
        }
        Ok(status)
    }
}

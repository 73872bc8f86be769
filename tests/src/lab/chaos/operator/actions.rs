//! What the operator does.

use std::sync::atomic::Ordering;

use bson::{Document, doc};
use fastrand::Rng;
use opgate_tests::{Opgate, eventually_eq, unique, until};

use super::{
    Site,
    config::{Edit, WEBHOOKS},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// `opgate apply` while the webhooks are behind.
    Apply(Edit),
    /// Pause a route, rename something, and resume.
    EditWhilePaused,
    /// Restart one replica with a new file, then the other with its old one, then that with the new one.
    RollOut,
    /// Restart both replicas with an earlier file.
    RollBack,
    /// Stop both replicas, let writes pile up, and start them with an edited file.
    EditWhileStopped,
    /// `opgate apply`, and then `opgate rollback`.
    ApplyAndRollBack,
    SeekBack,
    /// Replay the last seconds to every route.
    Replay,
    DropAndRenameOthers,
    /// Seek past what was written while both replicas were stopped. It records a gap.
    SeekForward,
    /// Replace a paused route with `--force`. It records a gap.
    Force,
}

impl Action {
    pub fn lossless() -> Vec<Self> {
        use Action::*;
        let others = [
            EditWhilePaused,
            RollOut,
            RollBack,
            ApplyAndRollBack,
            EditWhileStopped,
            SeekBack,
            Replay,
            DropAndRenameOthers,
        ];
        Edit::ALL.map(Apply).into_iter().chain(others).collect()
    }

    pub const LOSSY: [Self; 2] = [Self::SeekForward, Self::Force];
}

impl Site {
    pub async fn act(&mut self, action: Action, random: &mut Rng) {
        match action {
            Action::Apply(edit) => {
                self.fall_behind().await;
                self.config.edit(edit, random);
                self.apply(&[]).await;
            }
            Action::EditWhilePaused => {
                let route = random.usize(..4);
                self.command(&["pause", &self.config.route_name(route)]).await;
                self.pile_up().await;
                for edit in [Edit::RenameRoute, Edit::RenameSink, Edit::RenameSource, Edit::Steps] {
                    self.config.edit(edit, random);
                }
                self.apply(&[]).await;
                self.command(&["resume", &self.config.route_name(route)]).await;
            }
            Action::RollOut => {
                self.fall_behind().await;
                self.edit_freely(random);
                let first = random.usize(..2);
                self.restart(first, Some(&self.config.text()), random).await;
                self.restart(1 - first, None, random).await;
                self.expect_config().await;
                self.restart(1 - first, Some(&self.config.text()), random).await;
                self.files.push(self.config.clone());
            }
            Action::RollBack => {
                // A start does not apply the file that it applied last.
                if self.files.len() == 1 {
                    Box::pin(self.act(Action::EditWhileStopped, random)).await;
                }
                self.fall_behind().await;
                let earlier = self.files.remove(random.usize(..self.files.len() - 1));
                for replica in 0..2 {
                    self.restart(replica, Some(&earlier.text()), random).await;
                }
                self.config.return_to(&earlier);
                self.files.push(earlier);
            }
            Action::EditWhileStopped => {
                self.fall_behind().await;
                self.replicas.iter().for_each(|replica| replica.kill());
                self.pile_up().await;
                self.edit_freely(random);
                self.replicas.iter().for_each(|replica| replica.write("opgate.yaml", &self.config.text()));
                self.start_both().await;
                self.files.push(self.config.clone());
            }
            Action::SeekBack => {
                // A write that has arrived shows that the source is past this time, so the seek does not go forward.
                let time = jiff::Timestamp::now();
                self.pile_up().await;
                self.ledger.write_one(&self.shop()).await;
                self.command(&["seek", &self.config.source_of_first_route(), &time.to_string()]).await;
            }
            Action::ApplyAndRollBack => {
                self.fall_behind().await;
                let earlier = self.config.clone();
                self.edit_freely(random);
                self.apply(&[]).await;
                self.pile_up().await;
                self.command(&["rollback"]).await;
                self.config.return_to(&earlier);
            }
            Action::Replay => self.replay().await,
            Action::DropAndRenameOthers => self.drop_and_rename_others().await,
            Action::SeekForward => {
                self.replicas.iter().for_each(|replica| replica.kill());
                self.pile_up().await;
                // The dead replicas' leases keep the source from reading until the request is there.
                self.replicas.iter().for_each(|replica| replica.process().restart());
                until("the API", async || self.replicas[0].get("/healthz").await.is_some()).await;
                self.command(&["seek", &self.config.source_of_first_route(), "now"]).await;
            }
            Action::Force => {
                self.command(&["pause", &self.config.route_name(0)]).await;
                self.pile_up().await;
                self.config.replace_first_route();
                self.apply(&["--force"]).await;
            }
        }
        self.expect_config().await;
        self.is_slow.store(false, Ordering::Relaxed);
    }

    async fn replay(&self) {
        // The repeats of an earlier action must not share a request with replayed events.
        self.ledger.write_one(&self.shop()).await;
        let since = jiff::Timestamp::now().to_string();
        self.pile_up().await;
        self.ledger.write_one(&self.shop()).await;
        self.fall_behind().await;
        let (count, mut expected) = (|webhook| self.replays.lock().unwrap().count(webhook), Vec::new());
        let before = WEBHOOKS.map(count);
        for route in 0..4 {
            let replay = self.command(&["replay", &self.config.route_name(route), "--since", &since, "--json"]).await;
            expected.push(replay.json()["events"].as_u64().expect("a count"));
        }
        self.is_slow.store(false, Ordering::Relaxed);
        // A replay ends where its source is, and only the webhooks' sources are known to have passed `since`.
        for (at, webhook) in WEBHOOKS.into_iter().enumerate() {
            assert!(expected[at] > 0, "nothing was replayed to `{webhook}`");
            until("the replayed changes", async || count(webhook) >= before[at] + expected[at]).await;
        }
    }

    fn edit_freely(&mut self, random: &mut Rng) {
        self.config.edit(Edit::RenameRoute, random);
        for _ in 0..3 {
            let edit = Edit::ALL[random.usize(..Edit::ALL.len())];
            eprintln!("{:>25}{edit:?}", "");
            self.config.edit(edit, random);
        }
    }

    async fn apply(&self, flags: &[&str]) {
        self.replicas[0].write("next.yaml", &self.config.text());
        self.command(&[&["apply", "-c", "next.yaml"], flags].concat()).await;
    }

    async fn fall_behind(&self) {
        self.is_slow.store(true, Ordering::Relaxed);
        self.pile_up().await;
    }

    async fn pile_up(&self) {
        let written = self.ledger.written();
        until("more writes", async || self.ledger.written() > written + 100).await;
    }

    async fn restart(&self, replica: usize, file: Option<&str>, random: &mut Rng) {
        let replica = &self.replicas[replica];
        if random.bool() {
            replica.stop().await;
        }
        file.inspect(|file| replica.write("opgate.yaml", file));
        replica.process().restart();
        replica.ready().await;
    }

    async fn start_both(&self) {
        self.replicas.iter().for_each(|replica| replica.process().restart());
        futures::future::join_all(self.replicas.iter().map(Opgate::ready)).await;
    }

    async fn expect_config(&self) {
        let names = async || {
            let status = self.status().await;
            Vec::from_iter((0..4).map(|route| status["routes"][route]["name"].as_str().unwrap_or_default().to_owned()))
        };
        eventually_eq("the routes", Vec::from_iter((0..4).map(|route| self.config.route_name(route))), names).await;
    }

    async fn drop_and_rename_others(&self) {
        for _ in 0..5 {
            let (name, renamed) = (unique("other"), unique("other"));
            self.shop().collection(&name).insert_one(doc! {}).await.unwrap();
            self.mongo.admin(doc! {"renameCollection": format!("shop.{name}"), "to": format!("shop.{renamed}")}).await;
            self.shop().collection::<Document>(&renamed).drop().await.unwrap();
        }
    }
}

//! No released flag, config key, metric, route or field goes or changes its type.

use opgate_tests::{Mongo, Release, interface};

#[tokio::test]
async fn everything_that_a_release_offered_is_still_offered() {
    let today = interface::describe(&Mongo::shared().await).await;
    for release in Release::all() {
        let released = release.interface();
        assert!(!released.is_empty(), "the listing of {} is empty", release.commit);
        let gone: Vec<_> = released.difference(&today).map(String::as_str).collect();
        assert!(
            gone.is_empty(),
            "the release {} offered these, and this build does not. `cargo xtask interface` lists what it does.\n{}",
            release.commit,
            gone.join("\n")
        );
    }
}

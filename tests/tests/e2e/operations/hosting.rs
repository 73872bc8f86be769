//! `opgate run` and its NATS server.

use std::fs::File;

use opgate_tests::{Nats, Opgate, eventually_eq, opgate, output, until};
use rustix::process::{Pid, Signal, kill_process};

use super::Shop;

#[tokio::test]
async fn the_private_nats_is_restarted_is_not_shared_and_ends_with_a_killed_run() {
    let shop = Shop::open().await;
    let running = Opgate::run(&shop.config(&[("orders", "")])).await;
    kill_process(running.private_nats(), Signal::KILL).unwrap();
    shop.insert([1]).await;
    eventually_eq("the order", [1].into(), async || shop.delivered("orders")).await;

    let mut second = opgate(&["run", "--listen", "127.0.0.1:0"]);
    second.current_dir(running.directory());
    let second = output(second).await;
    assert!(second.code == 1 && second.stderr.contains("another `opgate run`"), "{}", second.stderr);

    kill_process(Pid::from_raw(running.id() as i32).unwrap(), Signal::KILL).unwrap();
    let held = File::open(running.directory().join("opgate-data/nats.lock")).unwrap();
    until("nats-server to end", async || held.try_lock().is_ok()).await;
}

#[tokio::test]
async fn credentials_in_the_nats_url_are_used_and_never_shown() {
    let (shop, nats) = (Shop::open().await, Nats::with_arguments(&["--user=opgate", "--pass=p@ss-word"]).await);
    let with = |password: &str| {
        let url = nats.url().replace("://", &format!("://opgate:{password}@"));
        Opgate::new(&shop.config(&[("orders", "")])).env("OPGATE_NATS", &url)
    };
    let refused = with("wrong-word").spawn();
    assert_eq!(refused.exited().await.code(), Some(1));
    assert!(refused.logs().contains("check --nats") && !refused.logs().contains("-word"), "{}", refused.logs());

    let running = with("p%40ss-word").start().await;
    shop.insert([1]).await;
    assert_eq!(shop.ids(1).await, [1]);
    assert!(running.stop().await.success() && !running.logs().contains("-word"), "{}", running.logs());
}

/// NATS 2.9 crashes if a stream is read while it is being created. That takes a moment, so this checks the rule that
/// prevents it, in the server's trace.
#[tokio::test]
async fn replicas_that_start_together_read_no_stream_before_it_is_created() {
    let (shop, nats) = (Shop::open().await, Nats::with_arguments(&["--trace"]).await);
    let replicas = [(); 3].map(|()| Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).spawn());
    for replica in &replicas {
        replica.ready().await;
    }
    let trace = nats.node(0).logs();
    let (mut created, mut reads) = (Vec::new(), 0);
    for call in trace.lines().filter_map(|line| line.split_once("PUB $JS.API.STREAM.")?.1.split(' ').next()) {
        match call.rsplit_once('.') {
            Some(("CREATE", stream)) => created.push(stream),
            Some(("MSG.GET" | "MSG.DELETE" | "PURGE" | "UPDATE", stream)) => {
                assert!(created.contains(&stream), "{call} came before the stream was created");
                reads += 1;
            }
            _ => {}
        }
    }
    assert!(reads > 0);
}

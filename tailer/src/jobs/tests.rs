use std::time::Duration;

use bson::rawdoc;
use bytes::Bytes;

use super::*;

fn key(id: i32) -> Bytes {
    rawdoc! {"_id": id}.into_bytes().into()
}

fn orders_of(customers: impl IntoIterator<Item = i32>) -> MatchJob {
    let values = customers.into_iter().map(key).collect();
    MatchJob { db: "shop".into(), collection: "orders".into(), field: "customer".into(), values, ..MatchJob::default() }
}

fn values(jobs: &Jobs) -> Vec<Vec<Bytes>> {
    jobs.0.iter().filter_map(|job| Some(job.matching()?.values.clone())).collect()
}

#[test]
fn every_value_is_kept_once_in_jobs_of_bounded_size() {
    let mut jobs = Jobs::default();
    jobs.add_matching("a".into(), None, 1, orders_of((0..2500).chain(0..2500)));
    jobs.add_matching("b".into(), None, 2, orders_of(2500..2600));
    assert_eq!(values(&jobs).iter().map(Vec::len).collect::<Vec<_>>(), [1000, 1000, 600]);
    assert_eq!(Jobs::restore(jobs.stored()).unwrap().stored(), jobs.stored());
}

#[test]
fn repeats_of_a_long_fan_out_wait_as_one_job_and_hold_up_no_other() {
    let under_way = Matching::new(MatchJob { after: key(500), ..orders_of([7]) }).unwrap();
    let mut jobs = Jobs(vec![Job::new("long".into(), None, 1, Work::Matching(under_way))]);
    for change in 2..200 {
        jobs.add_matching(change.to_string(), None, change, orders_of([7, 8]));
    }
    assert_eq!(values(&jobs), [[key(7)], [key(7)], [key(8)]]);
    jobs.at(0).due += Duration::from_secs(60);
    assert_eq!(jobs.next(), Some(2));
    jobs.cancel("long");
    assert_eq!(jobs.next(), Some(0));
}

#[test]
fn a_route_has_one_scan_running_and_one_waiting() {
    let mut jobs = Jobs::default();
    let sinks = || vec!["orders/elastic".to_owned()];
    jobs.add_rescan("first".into(), sinks());
    let Work::Scan(scan) = &mut jobs.at(0).work else { unreachable!() };
    scan.cursor.started = true;
    jobs.at(0).due += Duration::from_secs(60);
    jobs.add_rescan("second".into(), sinks());
    jobs.add_rescan("third".into(), sinks());
    assert_eq!(jobs.scans().map(|(job, ..)| job).collect::<Vec<_>>(), ["first", "second"]);
    assert_eq!(jobs.next(), Some(0));
}

import asyncio

from dibs.model.errors import StoreError
from dibs.server.files.write_groups import GroupWriter


def test_files_that_arrive_together_share_a_group_and_its_failure():
    groups = []

    async def store(contents):
        groups.append(list(contents))
        await asyncio.sleep(0)
        if "bad" in contents:
            raise StoreError("the disk is full")

    async def main():
        writer = GroupWriter(store)
        both = await asyncio.gather(
            writer.write({"a": b""}), writer.write({"bad": b""}), return_exceptions=True
        )
        assert [type(one) for one in both] == [StoreError, StoreError]
        gone = asyncio.create_task(writer.write({"gone": b""}))
        await asyncio.sleep(0)
        gone.cancel()
        await writer.write(dict.fromkeys(map(str, range(150)), b""))

    asyncio.run(main())
    assert groups[0] == ["a", "bad"] and groups[1][0] == "gone" and list(map(len, groups)) == [2, 100, 51]

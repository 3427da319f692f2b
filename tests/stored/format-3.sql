-- A dump of a format 3 store, with its expiry times and its key's lifetime moved far ahead.
PRAGMA application_id = 1296257108;
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE changes (position INTEGER PRIMARY KEY, writer TEXT NOT NULL, key TEXT NOT NULL);
INSERT INTO "changes" VALUES(1,'40e6f2e027b24f18','session:2cca0ebba20ffcc1c3da316a9a39a0b9');
INSERT INTO "changes" VALUES(2,'40e6f2e027b24f18','call:834be1c9c7d05e47');
INSERT INTO "changes" VALUES(3,'40e6f2e027b24f18','call:834be1c9c7d05e47');
INSERT INTO "changes" VALUES(4,'40e6f2e027b24f18','slow-tool:918da971e3adb86076cb604250c34b9d');
INSERT INTO "changes" VALUES(5,'40e6f2e027b24f18','call:834be1c9c7d05e47');
INSERT INTO "changes" VALUES(6,'40e6f2e027b24f18','call:834be1c9c7d05e47');
INSERT INTO "changes" VALUES(7,'40e6f2e027b24f18','call:555dc8780413d11b');
INSERT INTO "changes" VALUES(8,'40e6f2e027b24f18','call:555dc8780413d11b');
INSERT INTO "changes" VALUES(9,'40e6f2e027b24f18','call:555dc8780413d11b');
INSERT INTO "changes" VALUES(10,'40e6f2e027b24f18','call:555dc8780413d11b');
INSERT INTO "changes" VALUES(11,'40e6f2e027b24f18','call:555dc8780413d11b');
INSERT INTO "changes" VALUES(12,'40e6f2e027b24f18','call:ff85c4e920be5e36');
INSERT INTO "changes" VALUES(13,'40e6f2e027b24f18','call:ff85c4e920be5e36');
INSERT INTO "changes" VALUES(14,'40e6f2e027b24f18','call:abc6df92d39b4eb1');
INSERT INTO "changes" VALUES(15,'40e6f2e027b24f18','call:abc6df92d39b4eb1');
INSERT INTO "changes" VALUES(16,'40e6f2e027b24f18','call:abc6df92d39b4eb1');
INSERT INTO "changes" VALUES(17,'40e6f2e027b24f18','call:c01f9b90452012df');
INSERT INTO "changes" VALUES(18,'1cb5bd5def2a1a13','hold:6f6b0db1bd26147af837f8409d98e790');
CREATE TABLE entries (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        expires_at REAL NOT NULL,
        owner TEXT NOT NULL,
        tags TEXT NOT NULL,
        value BLOB NOT NULL
    );
INSERT INTO "entries" VALUES(1,'session:2cca0ebba20ffcc1c3da316a9a39a0b9',20000000000.0,'','["sessions"]',CAST('{"upstream":"8d45c3abcd851233378cbf61087151e4","revision":"2025-11-25","envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"list_changes":["toolsListChanged"],"saved_at":1798560509.474348}' AS BLOB));
INSERT INTO "entries" VALUES(2,'call:834be1c9c7d05e47',20000000000.0,'c49225e6cc0d6628','["calls","ff740d81ad0d472b7c35625bbca1756e","calls:open","unsettled:8d45c3abcd851233378cbf61087151e4"]',CAST('{"id":"834be1c9c7d05e47","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798560509.5278077,"format":3,"route":"default","signature":"65237821f340839c74fab6ce964b7e34","lock":"a13916b4115cefa62f5cc0e1adb102fe","locking":{"boards":[{"key":"2a336e8a87a8338dedc8f385acadbcb7"}],"owner":"236bfd2f1cf09d3afc6f7f9158d8b9c9","queued_at":1798560509.5278077,"wait_until":1798561109.5278077},"context":"e83f9e473829f83d4372177ca411fb1f","principal":"e6b4a4ba517ccf157464bc65f535067c","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":4,"phase":"finished","since":1798560509.8358471,"turn_at":1798560509.574011,"task_id":"finished","status":"completed","poll_seconds":0.05,"outcome":"completed","poller":"40e6f2e027b24f18","held":true,"tickets":[{"id":"723f75bc504257680b7978ad","request_id":"2","revision":"2025-11-25","asked_at":1798560509.5278077,"client":{},"session":"2cca0ebba20ffcc1c3da316a9a39a0b9","identity":"e20e3fd5f2667cffcd5d449069b82e7b","tags":["d02d4bcb4aa86daeb117d991ab0bdf79","bb6a7ec0ed6c552e7450d7e9f9ebc3e6"],"stream":1,"opened_at":1798560509.5735118,"left_at":1798560509.7045555,"survived":0.0,"retry_seconds":3}]}' AS BLOB));
INSERT INTO "entries" VALUES(3,'slow-tool:918da971e3adb86076cb604250c34b9d',20000000000.0,'','["slow-tools"]',CAST('' AS BLOB));
INSERT INTO "entries" VALUES(4,'result:834be1c9c7d05e47',20000000000.0,'','[]',CAST('{"result":{"content": [{"type": "text", "text": "flashed before the upgrade"}]}}' AS BLOB));
INSERT INTO "entries" VALUES(5,'call:555dc8780413d11b',20000000000.0,'3277c39b4b65df23','["calls","ee1559415d89e97a0e9b6dd871e642cf","9a1783549c5ffc5618548518d38022d6","a6b84154acb3673d9cfef3a36582b00c","unsettled:8d45c3abcd851233378cbf61087151e4"]',CAST('{"id":"555dc8780413d11b","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798560509.862862,"format":3,"route":"default","signature":"22bfa6e3625e27f9e2b4802a50d62fb2","lock":"f97ccfc11c48281b55127af135f42952","locking":{"boards":[{"key":"444119e829b9097579d3e1a59862da05"}],"owner":"236bfd2f1cf09d3afc6f7f9158d8b9c9","queued_at":1798560509.862862,"wait_until":1798561109.862862},"context":"f5e3240ff328015f215a6485db96321f","principal":"cae1adbbfd304c7054b82727074ba6da","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":4,"phase":"finished","since":1798560509.9543853,"turn_at":1798560509.8793998,"task_id":"keyed","status":"completed","poll_seconds":0.05,"outcome":"completed","poller":"40e6f2e027b24f18","held":true,"tickets":[{"id":"dd4080d181ed421036838883","request_id":"3","revision":"2025-11-25","asked_at":1798560509.862862,"client":{},"session":"2cca0ebba20ffcc1c3da316a9a39a0b9","identity":"15e52e0377b11a70410d8bb45ccbb036","tags":["84171e21b1dd568471a51a7bea276a63","57285f7bc2c9f9115f12ab95d7079c1d"],"keys":{"9a1783549c5ffc5618548518d38022d6":20000000000.0,"a6b84154acb3673d9cfef3a36582b00c":20000000000.0},"stream":1,"opened_at":1798560509.8691556,"left_at":1798560509.956464,"survived":0.0,"sent_away":true,"retry_seconds":3,"closing":"delivered"}],"delivered_at":1798560509.9562786}' AS BLOB));
INSERT INTO "entries" VALUES(6,'result:555dc8780413d11b',20000000000.0,'','[]',CAST('{"result":{"content": [{"type": "text", "text": "flashed once"}]}}' AS BLOB));
INSERT INTO "entries" VALUES(7,'call:ff85c4e920be5e36',20000000000.0,'31e37f4496ec8378','["calls","d84483330295e698cddc53a794d2765e","calls:open","unknown:8d45c3abcd851233378cbf61087151e4","unsettled:8d45c3abcd851233378cbf61087151e4","locks"]',CAST('{"id":"ff85c4e920be5e36","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798560509.9738991,"format":3,"route":"default","signature":"87af7ee62df64a722a1474a09fe41daa","lock":"e0221b42f5e36d26348e2cabc5c8a2b5","locking":{"boards":[{"key":"44788d2e18d65460edd0f13a11a35dee"}],"owner":"236bfd2f1cf09d3afc6f7f9158d8b9c9","queued_at":1798560509.9738991,"wait_until":1798561109.9738991},"context":"27a7ed527854b6b36818afb0e7b64b3f","principal":"e30d70b719a6964f688b47c8f45be9ae","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":2,"phase":"finished","since":1798560510.016415,"turn_at":1798560509.9815764,"outcome":"unknown","detail":"the upstream took the request and gave no answer (RemoteProtocolError)","poller":"40e6f2e027b24f18","held":true,"tickets":[{"id":"6fa856af4be2a35a76ab1dcb","request_id":"4","revision":"2025-11-25","asked_at":1798560509.9738991,"client":{},"session":"2cca0ebba20ffcc1c3da316a9a39a0b9","identity":"55d9174f995493dcbdfd9c324e9da144","tags":["d494f555394c43ebaada946118fc0991","fbc3262d868ca4a9a635db351586255d"],"stream":1,"opened_at":1798560509.9811764,"left_at":1798560510.0235362,"survived":0.0,"sent_away":true,"retry_seconds":3,"closing":"delivered"}],"delivered_at":1798560510.0233612}' AS BLOB));
INSERT INTO "entries" VALUES(8,'call:abc6df92d39b4eb1',20000000000.0,'540537e2f8598e9b','["calls","1ffa676b1282362ea33d5c3a3e7e2617","calls:open","unsettled:8d45c3abcd851233378cbf61087151e4","locks"]',CAST('{"id":"abc6df92d39b4eb1","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798560510.0491378,"format":3,"route":"default","signature":"da897d3993dce8da67620b0440966c3d","lock":"3924813a0babc6b804fb78fae5c669bf","locking":{"boards":[{"key":"674e6fed03605d5aec64527854e56fe2"}],"owner":"236bfd2f1cf09d3afc6f7f9158d8b9c9","queued_at":1798560510.0491378,"wait_until":1798561110.0491378},"context":"0b7045b1c967b0e871fc40b1af686611","principal":"937221bd0ae39b359177f96ded5bb923","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":2,"phase":"polling","since":1798560510.0755277,"turn_at":1798560510.0542588,"task_id":"running","status":"working","poll_seconds":0.05,"poller":"40e6f2e027b24f18","held":true,"tickets":[{"id":"409da78cab52065aa26c41d5","request_id":"5","revision":"2025-11-25","asked_at":1798560510.0491378,"client":{},"session":"2cca0ebba20ffcc1c3da316a9a39a0b9","identity":"daef277f91b1d05f9d6a08bff459d750","tags":["47b6866d0f9b690ca091781573b870da","a8195dd70c5f352c892abeaedae6b915"],"stream":1,"opened_at":1798560510.0539327,"left_at":1798560510.1127875,"survived":0.0,"retry_seconds":3}]}' AS BLOB));
INSERT INTO "entries" VALUES(9,'call:c01f9b90452012df',20000000000.0,'ad34e68d2f40d913','["calls","6c185b66c33853275027b1665dd1efb7","calls:open","unsettled:8d45c3abcd851233378cbf61087151e4","locks"]',CAST('{"id":"c01f9b90452012df","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798560510.1537588,"format":3,"route":"default","signature":"b677e5e8b738ae2b92b01868d9fcfa90","lock":"3924813a0babc6b804fb78fae5c669bf","locking":{"boards":[{"key":"674e6fed03605d5aec64527854e56fe2"}],"owner":"236bfd2f1cf09d3afc6f7f9158d8b9c9","queued_at":1798560510.1537588,"wait_until":1798561110.1537588},"context":"69da24f5383f1b20a31240f007122461","principal":"7e956fc86829d10644967c93b45f85ff","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"phase":"queued","poller":"40e6f2e027b24f18","held":true,"tickets":[{"id":"2775621389540d8b151293f6","request_id":"7","revision":"2025-11-25","asked_at":1798560510.1537588,"client":{},"session":"2cca0ebba20ffcc1c3da316a9a39a0b9","identity":"a8acd234cca5e7c15af67a9c1224c207","tags":["8d4948845605e950bc657c940afcbeeb","426b16941ccdd66c3eb9dfb6be128f41"],"progress_token":"\"progress-6\"","stream":1,"replica":"40e6f2e027b24f18","opened_at":1798560510.1650333}]}' AS BLOB));
INSERT INTO "entries" VALUES(10,'hold:6f6b0db1bd26147af837f8409d98e790',20000000000.0,'60b38c76ef7aef69','["locks"]',CAST('{"id":"6f6b0db1bd26147af837f8409d98e790","upstream":"8d45c3abcd851233378cbf61087151e4","route":"default","url":"http://127.0.0.1:9/mcp","board":{"key":"df26cd8cc82991ec386d44434914ff61","values":["broken"]},"reason":"its cable is loose","operator":"operator","since":1798560510.2968967}' AS BLOB));
CREATE TABLE meta (secret BLOB NOT NULL);
INSERT INTO "meta" VALUES(X'6AB4E0D9255A935A7811DF3A440E2669701A348F8B8F3F8625908B8FD719E911');
CREATE TABLE tags (tag TEXT NOT NULL, entry INTEGER NOT NULL, PRIMARY KEY (tag, entry)) WITHOUT ROWID;
INSERT INTO "tags" VALUES('1ffa676b1282362ea33d5c3a3e7e2617',8);
INSERT INTO "tags" VALUES('6c185b66c33853275027b1665dd1efb7',9);
INSERT INTO "tags" VALUES('9a1783549c5ffc5618548518d38022d6',5);
INSERT INTO "tags" VALUES('a6b84154acb3673d9cfef3a36582b00c',5);
INSERT INTO "tags" VALUES('calls',2);
INSERT INTO "tags" VALUES('calls',5);
INSERT INTO "tags" VALUES('calls',7);
INSERT INTO "tags" VALUES('calls',8);
INSERT INTO "tags" VALUES('calls',9);
INSERT INTO "tags" VALUES('calls:open',2);
INSERT INTO "tags" VALUES('calls:open',7);
INSERT INTO "tags" VALUES('calls:open',8);
INSERT INTO "tags" VALUES('calls:open',9);
INSERT INTO "tags" VALUES('d84483330295e698cddc53a794d2765e',7);
INSERT INTO "tags" VALUES('ee1559415d89e97a0e9b6dd871e642cf',5);
INSERT INTO "tags" VALUES('ff740d81ad0d472b7c35625bbca1756e',2);
INSERT INTO "tags" VALUES('locks',7);
INSERT INTO "tags" VALUES('locks',8);
INSERT INTO "tags" VALUES('locks',9);
INSERT INTO "tags" VALUES('locks',10);
INSERT INTO "tags" VALUES('sessions',1);
INSERT INTO "tags" VALUES('slow-tools',3);
INSERT INTO "tags" VALUES('unknown:8d45c3abcd851233378cbf61087151e4',7);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',2);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',5);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',7);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',8);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',9);
CREATE INDEX entries_by_expiry ON entries (expires_at);
CREATE TRIGGER tag AFTER INSERT ON entries BEGIN
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END;
CREATE TRIGGER retag AFTER UPDATE OF tags ON entries WHEN new.tags != old.tags BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END;
CREATE TRIGGER untag AFTER DELETE ON entries BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
    END;
COMMIT;
